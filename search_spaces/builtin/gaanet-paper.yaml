# The tables of the GAANet paper, at its settings. It needs GPUs, a dataset and the LRW ResNet-18:
#   avsweep run gaanet-paper data.path=LRS2-2Mix lips.weights=lrw_resnet18_mstcn_adamw_s3.pth.tar
# With preset=tiny it only checks the pipeline, and lips.weights may be left out.
recipe: gaanet
preset: published
label: GAANet

ablations:
  main:
    caption: Comparison with other separators on the same data.
    mixture_row: true
    arms:
      AV-ConvTasNet: {recipe: avconvtasnet}
      AV-TFGridNet: {recipe: avtfgridnet}
      IIANet: {recipe: iianet}
  components:
    grid: {model.gga: [false, true], model.amf: [false, true]}
  iterations:
    vary: {model.n1: [1, 2, 3, 4, 5]}
  depth:
    vary: {model.depth: [3, 4, 5]}

seeds: 3
evaluate: {metrics: [si_snri, sdri, pesq_nb_raw]}
