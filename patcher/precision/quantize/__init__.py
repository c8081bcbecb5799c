"""All of int8 and int4: the samples, the forms of each layer, the search and the goals."""
