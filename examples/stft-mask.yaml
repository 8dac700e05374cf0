# Trains the separator of stft_mask.py, which is beside this file, in minutes on a CPU:
#   avsweep run examples/stft-mask.yaml data.path=CORPUS
recipe: stft_mask:StftMask
data:
  path: synthetic
  split_by: utterance
  segment_seconds: 2.0
  augment_lips: false
  validation_mixtures: 40
  test_mixtures: 40
lips: {features: 32, widths: [8, 16]}
model: {channels: 96, blocks: 4}
train: {epochs: 4, steps_per_epoch: 250, batch_size: 8, lr: 3e-3, schedule: cosine, warmup_steps: 40}
evaluate: {metrics: [si_snri, stoi]}

# Its settings are searched and ablated like those of a built-in recipe:
# search: {trials: 6, space: {model.blocks: {low: 2, high: 6}}}
# ablations: {lips: {vary: {model.gated: [false, true]}}}
