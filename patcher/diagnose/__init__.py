"""Why a result differs: the stage, the layer, the line, and a reproduction."""
