# For `gigamil submit`: the cluster that `gigamil k8s` makes by default, standing.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: gigamil
spec:
  rayVersion: 2.61.0
  # KubeRay makes the token, and keeps it in the Secret gigamil.
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
    securityContext: &unprivileged
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0"}
    template:
      metadata: &metadata
        labels:
          app.kubernetes.io/part-of: gigamil
          app.kubernetes.io/component: ray
      spec:
        restartPolicy: Never
        automountServiceAccountToken: true # For the autoscaler.
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: gigamil
            securityContext: *unprivileged
            resources:
              requests: {cpu: "2", memory: 16Gi, ephemeral-storage: 30G}
              limits: {cpu: "2", memory: 16Gi}
            envFrom: &secrets
              - secretRef: {name: object-store, optional: true}
            volumeMounts: &mounts
              - {name: shared-memory, mountPath: /dev/shm}
              - {name: scratch, mountPath: /tmp}
        volumes:
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
          - {name: scratch, emptyDir: {}}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        metadata: *metadata
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: *user
          containers:
            - name: ray
              image: gigamil
              securityContext: *unprivileged
              resources:
                requests: {cpu: "8", memory: 32Gi, ephemeral-storage: 30G}
                limits: {cpu: "8", memory: 32Gi}
              envFrom: *secrets
              volumeMounts: *mounts
          volumes:
            - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 32Gi}}
            - {name: scratch, emptyDir: {}}
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        metadata: *metadata
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: *user
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists}
          containers:
            - name: ray
              image: gigamil
              securityContext: *unprivileged
              resources:
                requests: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1", ephemeral-storage: 30G}
                limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
              envFrom: *secrets
              volumeMounts: *mounts
          volumes:
            - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 32Gi}}
            - {name: scratch, emptyDir: {}}
