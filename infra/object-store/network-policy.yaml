apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: object-store
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: object-store
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/component: ray
        - podSelector:
            matchLabels:
              app.kubernetes.io/component: mlflow
      ports:
        - port: 8333
