# One S3-compatible server on one volume, with no replicas.
apiVersion: v1
kind: Service
metadata:
  name: object-store
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/component: object-store
  ports:
    - port: 8333
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: object-store
spec:
  serviceName: object-store
  selector:
    matchLabels:
      app.kubernetes.io/component: object-store
  template:
    metadata:
      labels:
        app.kubernetes.io/component: object-store
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: seaweedfs
          image: chrislusf/seaweedfs:4.18
          command:
            - weed
            - server
            - -dir=/data
            # Only the S3 gateway checks credentials, so all else stays on loopback.
            - -ip=127.0.0.1
            - -s3
            - -s3.ip.bind=0.0.0.0
            - -s3.port=8333
            - -s3.port.iceberg=0
            - -volume.max=0
            - -master.volumeSizeLimitMB=1024
          # Key by key: without them it would start, and let anyone in.
          env:
            - name: AWS_ACCESS_KEY_ID
              valueFrom:
                secretKeyRef: {name: object-store, key: AWS_ACCESS_KEY_ID}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom:
                secretKeyRef: {name: object-store, key: AWS_SECRET_ACCESS_KEY}
          readinessProbe:
            tcpSocket: {port: 8333}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 500Gi}
