"""GAANet: global-guided asymmetric attention for audio-visual speech separation."""
