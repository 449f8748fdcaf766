"""Grouped 3×3 convolution with narrow groups, as in ResNeXt and RegNet."""
