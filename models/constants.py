"""The sample rate, frame rate and crop size that all models and datasets share."""

SAMPLE_RATE = 16_000
FRAME_RATE = 25
SAMPLES_PER_FRAME = SAMPLE_RATE // FRAME_RATE
LIP_PIXELS = 88
