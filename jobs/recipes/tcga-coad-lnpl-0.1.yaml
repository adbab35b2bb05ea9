# LNPL-MIL (Shao et al., ICCV 2023), table 4: TCGA-COAD survival with 0.1% of NCT-CRC.
# docs/recipes.md says how to get the data.
output: runs/tcga-coad-lnpl-0.1
store: store
cohort:
  table: cohort.csv
  slides: slides
  patients: TCGA-CDR-SupplementalTableS1.xlsx
  sheet: TCGA-CDR
task: {type: survival, time: OS.time, event: OS, bins: 4}
tiling: {mpp: 0.5, size: 224}
encoder: {name: resnet18.tv_in1k}
weak: {patches: nct-crc-80, mpp: 0.5, positive: [LYM, STR, TUM], method: finetune}
select: {rule: partition, top_k: 400, super_patch: 50, roi_threshold: 0.2}
models:
  - name: tod_mil
    layers: 4
    ida_weight: 0.001
  - abmil
  - dsmil
  - patch_gcn
train: {preset: paper}
cv: {folds: 4, seeds: [0]}
