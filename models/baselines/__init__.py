"""Published separators that serve as baselines: AV-ConvTasNet and AV-TFGridNet."""
