"""Sizes that follow values. ncnn has none, so each is padded to a bound, beside its count."""
