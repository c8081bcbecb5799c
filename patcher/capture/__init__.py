"""From a model to one functional graph, with module patches applied and the model unharmed."""
