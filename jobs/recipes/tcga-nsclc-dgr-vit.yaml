# DGR-MIL (Zhu et al., ECCV 2024): TCGA-NSCLC with an ImageNet ViT.
# docs/recipes.md says how to get the data.
output: runs/tcga-nsclc-dgr-vit
store: store
cohort:
  table: cohort.csv
  slides: slides
  patients: TCGA-CDR-SupplementalTableS1.xlsx
  sheet: TCGA-CDR
task: {type: classification, label: type, classes: [LUAD, LUSC], positive: LUSC}
tiling: {mpp: 0.5, size: 224}
encoder: {name: vit_base_patch16_224.augreg_in21k_ft_in1k}
models:
  - name: dgr_mil
    global_vectors: 5
    alignment_weight: 0.1
    diversity_weight: 0.1
  - abmil
  - dsmil
  - {name: clam_sb, subtyping: true}
  - {name: clam_mb, subtyping: true}
  - transmil
  - {name: dtfd_mil, id: dtfd_maxs, distil: maxs}
  - {name: dtfd_mil, id: dtfd_maxmins, distil: maxmins}
  - {name: dtfd_mil, id: dtfd_afs, distil: afs}
train: {preset: paper}
cv: {folds: 4, seeds: [0]}
