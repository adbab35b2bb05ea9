# No pod of ours takes a connection that another policy does not allow.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deny-ingress
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: gigamil
  policyTypes: [Ingress]
---
# For the standing cluster and for those of `gigamil k8s`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ray
spec:
  podSelector: &ray
    matchLabels:
      app.kubernetes.io/part-of: gigamil
      app.kubernetes.io/component: ray
  policyTypes: [Ingress]
  ingress:
    # Ray, gloo and NCCL choose their ports at run time.
    - from:
        - podSelector: *ray
    # The operator asks the job server how a RayJob is doing.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
      ports:
        - port: 8265
