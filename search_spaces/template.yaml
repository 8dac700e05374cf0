# Check this study with `avsweep plan FILE`, and run it with `avsweep run FILE`.
# It is named after the file unless you add a line `name: ...`.

recipe: gaanet   # or cfavss, iianet, avconvtasnet, avtfgridnet, external, or yours as module:Name
preset: small    # paper, published, small (minutes on a CPU) or tiny (seconds, for trying things out)

data:
  # Relative to this file, or on s3://. A directory of SPEAKER/UTTERANCE.wav with their mouth clips,
  # a CSV manifest, LRS2-2Mix and its kin, or a list of such sets.
  path: synthetic
  split_by: speaker   # or utterance, to test on speakers that were heard in training

# The recipe's sections override the preset.
model: {n1: 2}
train: {epochs: 4, steps_per_epoch: 100}
# lips: {weights: lrw_resnet18_mstcn_adamw_s3.pth.tar}   # a pretrained lip front end

# Optional. Runs on validation data, and its best trial becomes the baseline.
search:
  budget: 4   # in full trainings; trial 0 has this file's own settings
  # hours: 12   # after which no further trial starts
  objective: si_snri   # or a weighted sum, such as {si_snri: 1, pesq: 4}
  space:
    train.lr: {low: 1e-3, high: 1e-2, log: true}
    model.depth: [2, 3, 4]

# Optional. Each entry becomes a table.
ablations:
  components:
    grid: {model.gga: [false, true], model.amf: [false, true]}   # every combination
  # iterations:
  #   vary: {model.n1: [1, 2, 3]}                                # one setting at a time
  # shortcuts:
  #   arms:                                                      # named changes
  #     no audio-only iterations: {model.n2: 0}
  # main:
  #   arms: {IIANet: {recipe: iianet}}                           # other separators

seeds: 3   # each arm trains with seeds 0, 1 and 2
evaluate: {metrics: [si_snri, sdri, pesq, stoi]}   # or your own, as "module:function"

# resources: {workers: 2, gpus_per_worker: 1}   # for each training; the default fits the machine
# resources.slurm: {gpus_per_node: 4, time: "24:00:00"}   # for `avsweep run --address slurm`
# keep: {checkpoints: 5, weights: all}          # of how many of the search's best trials
# storage: s3://bucket/prefix                   # or a directory, for checkpoints and scores
