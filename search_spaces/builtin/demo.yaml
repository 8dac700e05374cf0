# A whole study in about two minutes on two cores. Its voices and mouths are synthetic, so the
# results show that the pipeline works and say nothing about real speech.
recipe: gaanet
preset: small
data:
  path: synthetic
  segment_seconds: 1.6
  validation_share: 0.2
  test_share: 0.2
  validation_mixtures: 24
  test_mixtures: 40
lips: {features: 16, widths: [8, 16]}
model: {n1: 1, n2: 1, depth: 2, bottleneck_channels: 48, audio_channels: 48, video_channels: 16}
train: {epochs: 3, steps_per_epoch: 50, warmup_steps: 10}

search:
  trials: 4
  space:
    train.lr: {low: 2e-3, high: 1e-2, log: true}
    model.depth: [1, 2, 3]

ablations:
  components:
    vary: {model.gga: [false, true], model.amf: [false, true]}

seeds: 2
evaluate: {metrics: [si_snri, sdri, pesq, stoi]}
