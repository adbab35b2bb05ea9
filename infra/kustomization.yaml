# Everything, in the namespace gigamil. docs/kubernetes.md says which Secrets to make first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gigamil
resources:
  - namespace
  - object-store # Leave out if you have an S3-compatible store.
  - mlflow
  - ray # Leave out if all runs come from `gigamil k8s`.
labels:
  - pairs:
      app.kubernetes.io/part-of: gigamil
    includeTemplates: true
images:
  - name: gigamil
    newName: gigamil # Put your registry in front.
    newTag: 0.1.0-gpu
