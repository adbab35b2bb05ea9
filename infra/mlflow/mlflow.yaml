apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/component: mlflow
  ports:
    - port: 5000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: mlflow
  template:
    metadata:
      labels:
        app.kubernetes.io/component: mlflow
    spec:
      automountServiceAccountToken: false
      # Or Kubernetes sets MLFLOW_PORT to this Service's URL, and MLflow reads that variable.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: make-bucket
          image: gigamil
          command:
            - python
            - -c
            - |
              import os, boto3
              from botocore.exceptions import ClientError

              bucket = os.environ["MLFLOW_ARTIFACTS_DESTINATION"].split("/")[2]
              store = boto3.client("s3")
              try:
                  store.head_bucket(Bucket=bucket)
              except ClientError as error:
                  if error.response["Error"]["Code"] != "404":
                      raise
                  store.create_bucket(Bucket=bucket)
          env:
            - &artifacts {name: MLFLOW_ARTIFACTS_DESTINATION, value: "s3://gigamil/mlflow"}
          envFrom:
            - secretRef: {name: object-store}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: mlflow
          image: gigamil
          command:
            - mlflow
            - server
            - --host=0.0.0.0
            - --port=5000
            - --workers=2
            # SQLAlchemy's default driver is psycopg 3, which the image does not have.
            - --backend-store-uri=postgresql+psycopg2://mlflow@postgres:5432/mlflow
            - --allowed-hosts=mlflow:5000,mlflow.gigamil:5000,mlflow.gigamil.svc:5000,mlflow.gigamil.svc.cluster.local:5000,localhost:*,127.0.0.1:*
          env:
            - *artifacts
            # Its job runners serve only the LLM features, and each is a process with MLflow loaded.
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            # Not in the URI, where it would show in the list of processes and need escaping.
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: postgres, key: password}
          envFrom:
            - secretRef: {name: object-store}
          readinessProbe:
            httpGet: {path: /health, port: 5000}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
