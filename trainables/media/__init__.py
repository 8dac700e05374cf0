"""Audio and video decoding, face tracking and mouth cropping."""
