"""Layers in int8 and int4. All of it is numpy, since the ncnn wheel has no quantiser."""
