"""The task of a transformers model that generates: a decoder with its cache, and any encoder."""
