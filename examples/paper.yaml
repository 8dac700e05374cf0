# The tables of a paper at the `small` size, for a CPU. See docs/comparisons.md.
#   avsweep run examples/paper.yaml data.path=CORPUS
recipe: gaanet
preset: small
label: GAANet
data:
  path: synthetic
  split_by: utterance  # a small corpus has too few speakers to hold some out
# Every arm inherits these, so all rows train for equally many steps.
train: {epochs: 4, steps_per_epoch: 100, batch_size: 8, schedule: cosine, warmup_steps: 80}
seeds: 3

evaluate:
  metrics: [si_snri, stoi]
  test_sets:
    Clean: {}
    Noisy, reverberant: {noise: simulated, rirs: simulated, snr_db: [0, 10]}
    3 talkers: {talkers: [0, 1, 0]}

ablations:
  main:
    caption: Five separators, trained on clean mixtures of two talkers.
    columns: [si_snri, stoi, params, macs]
    mixture_row: true
    deviation: true
    arms:
      IIANet: {recipe: iianet}
      AV-ConvTasNet: {recipe: avconvtasnet}
      AV-TFGridNet: {recipe: avtfgridnet}
      STFT mask: {recipe: "stft_mask:StftMask", preset: paper, train.lr: 3e-3}
  data size:
    caption: GAANet on a fraction of the training clips, for equally many steps.
    columns: [si_snri, delta, p]
    vary: {data.training.fraction: [0.25, 0.5, 1]}
  components:
    caption: Ablation of global-guided attention (gga) and asymmetric fusion (amf).
    columns: [si_snri, delta, p, params]
    grid: {model.gga: [false, true], model.amf: [false, true]}
