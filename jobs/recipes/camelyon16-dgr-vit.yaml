# DGR-MIL (Zhu et al., ECCV 2024): Camelyon16 with an ImageNet ViT.
# docs/recipes.md says how to get the data.
output: runs/camelyon16-dgr-vit
store: store
cohort: {table: cohort.csv, slides: images, slide: image, split: split, site: center}
task: {type: classification, label: type, positive: tumor}
tiling: {mpp: 0.5, size: 224}
encoder: {name: vit_base_patch16_224.augreg_in21k_ft_in1k}
models:
  - name: dgr_mil
    global_vectors: 5
    alignment_weight: 0.1
    diversity_weight: 0.1
  - abmil
  - dsmil
  - clam_sb
  - clam_mb
  - transmil
  - {name: dtfd_mil, id: dtfd_maxs, distil: maxs}
  - {name: dtfd_mil, id: dtfd_maxmins, distil: maxmins}
  - {name: dtfd_mil, id: dtfd_afs, distil: afs}
train: {preset: paper}
cv: {folds: 4, seeds: [0]}
