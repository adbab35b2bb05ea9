# LNPL-MIL (Shao et al., ICCV 2023), table 3: Camelyon16 with 0.5% of the patch labels.
# docs/recipes.md says how to get the data.
output: runs/camelyon16-lnpl-0.5
store: store
cohort: {table: cohort.csv, slides: images, slide: image, split: split, site: center}
task: {type: classification, label: type, positive: tumor}
tiling: {mpp: 0.25, size: 224}
encoder: {name: resnet18.tv_in1k}
weak: {annotations: annotations, positive: [Tumor], per_class: 1400, method: finetune}
select: {rule: partition, top_k: 400, super_patch: 50, roi_threshold: 0.2}
models:
  - name: tod_mil
    layers: 4
    ida_weight: 0.001
  - abmil
  - clam_sb
  - dtfd_mil
  - dsmil
  - patch_gcn
train: {preset: paper}
cv: {folds: 4, seeds: [0]}
