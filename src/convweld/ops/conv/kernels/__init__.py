"""Dense convolution as implicit matrix products over channels-last feature maps."""
