# The ablation of the CF-AVSS paper, at its settings, and five that it lacks. It needs GPUs, a data
# set and AV-HuBERT Base:
#   avsweep run cfavss-paper data.path=CORPUS lips.weights=base_vox_iter5.pt
# With preset=tiny it only checks the pipeline, and lips.weights may be left out.
recipe: cfavss
preset: published

ablations:
  stages:
    arms:
      w/o post-fusion: {fusion.alpha: 1}
      w/o TSR and post-fusion: {fusion.alpha: 0}
  losses:
    arms:
      w/o PESQ loss: {refine.loss.pesq: 0}
      w/o discriminators: {refine.loss.adversarial: 0, refine.loss.feature_matching: 0}
      w/o over-suppression loss: {refine.loss.over: 0}
  training:
    arms:
      w/o progressive targets: {coarse.model.progressive: false}
      w/o video damage:
        data.damage: {mask: 0, blur: 0, dropped_frames: 0, no_video: 0}

seeds: 3
evaluate:
  metrics: [si_sdr, pesq, stoi]
  # The challenge's other metrics, with the dnsmos extra, evaluate.recogniser and
  # evaluate.speaker_model respectively.
  optional_metrics: [dnsmos_ovrl, cer, spk_sim]
  conditions: [mask, blur, dropped_frames, no_video]
