"""Front ends that turn mouth clips into one feature vector a frame."""
