"""The `cluster` section as KubeRay's specs. infra/ray holds the same cluster, standing."""

import math
from importlib.metadata import version
from typing import Any

from gigamil.distributed.config import ClusterConfig, GPUWorkers, Pod, Workers

Spec = dict[str, Any]

CONFIG_FOLDER, CONFIG_FILE, CONFIG_ANNOTATION = "/etc/gigamil", "config.yaml", "gigamil/config"
GPU = "nvidia.com/gpu"
# The network policies in infra/ know our pods by this. KubeRay sets app.kubernetes.io/name.
LABELS = {"app.kubernetes.io/part-of": "gigamil", "app.kubernetes.io/component": "ray"}
UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
SPARE_DISK_GB = 10
"""Beside the cache: logs, the encoder, and results on their way to the store."""
IDLE_SECONDS = 120


def worker_groups(cluster: ClusterConfig) -> dict[str, Workers]:
    groups: dict[str, Workers] = {"cpu": cluster.cpu_workers}
    if cluster.device != "cpu":
        groups["gpu"] = cluster.gpu_workers
    return {name: group for name, group in groups.items() if group.max}


def job_spec(cluster: ClusterConfig, image: str, config_text: str) -> Spec:
    spec = cluster_spec(cluster, image)
    # As a file made from an annotation, the config passes through no shell and no `$(NAME)`.
    head = spec["headGroupSpec"]["template"]
    head["metadata"]["annotations"] = {CONFIG_ANNOTATION: config_text}
    field = {"fieldPath": f"metadata.annotations['{CONFIG_ANNOTATION}']"}
    source = {"items": [{"path": CONFIG_FILE, "fieldRef": field}]}
    head["spec"]["volumes"].append({"name": "config", "downwardAPI": source})
    head["spec"]["containers"][0]["volumeMounts"].append(
        {"name": "config", "mountPath": CONFIG_FOLDER, "readOnly": True}
    )
    # KubeRay's own submitter pod would lack our labels, pull secrets and security settings.
    resources = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"memory": "1Gi"}}
    submitter = _template(cluster, cluster.head, image, name="submitter", resources=resources)
    return {
        "entrypoint": f"gigamil run {CONFIG_FOLDER}/{CONFIG_FILE}",
        "shutdownAfterJobFinishes": True,
        "backoffLimit": cluster.retries,
        "submitterPodTemplate": submitter,
        "rayClusterSpec": spec,
    }


def cluster_spec(cluster: ClusterConfig, image: str) -> Spec:
    head = _ray_template(cluster, cluster.head, image)
    head["spec"]["automountServiceAccountToken"] = True  # The autoscaler asks for pods with it.
    return {
        "rayVersion": version("ray"),
        "authOptions": {"mode": "token"},
        "enableInTreeAutoscaling": True,
        "autoscalerOptions": {
            "version": "v2",
            "idleTimeoutSeconds": IDLE_SECONDS,
            "securityContext": UNPRIVILEGED,
        },
        "headGroupSpec": {
            "serviceType": "ClusterIP",
            # Its cores and memory are for the driver; losing the head loses the job.
            "rayStartParams": {"num-cpus": "0"},
            "template": head,
        },
        "workerGroupSpecs": [
            {
                "groupName": name,
                "replicas": group.min,
                "minReplicas": group.min,
                "maxReplicas": group.max,
                "rayStartParams": {},
                "template": _ray_template(cluster, group, image),
            }
            for name, group in worker_groups(cluster).items()
        ],
    }


def _ray_template(cluster: ClusterConfig, pod: Pod, image: str) -> Spec:
    limits = {"cpu": str(pod.cpus), "memory": pod.memory}
    if isinstance(pod, GPUWorkers):
        limits[GPU] = str(pod.gpus)
    disk = {"ephemeral-storage": f"{math.ceil(cluster.cache_gb) + SPARE_DISK_GB}G"}
    claims = dict.fromkeys(volume.claim for volume in cluster.volumes)
    names = {claim: f"claim-{number}" for number, claim in enumerate(claims)}
    optional = {} if "secrets" in cluster.model_fields_set else {"optional": True}
    template = _template(
        cluster,
        pod,
        image,
        name="ray",
        resources={"requests": limits | disk, "limits": limits},
        # Kubernetes expands `$(NAME)` in a value, and reads `$$` as `$`.
        env=[{"name": key, "value": text.replace("$", "$$")} for key, text in cluster.env.items()],
        envFrom=[{"secretRef": {"name": name, **optional}} for name in cluster.secrets],
        volumeMounts=[
            {"name": "shared-memory", "mountPath": "/dev/shm"},
            {"name": "scratch", "mountPath": "/tmp"},
            *(
                {"name": names[each.claim], "mountPath": each.path, "readOnly": each.read_only}
                for each in cluster.volumes
            ),
        ],
    )
    template["spec"]["volumes"] = [
        {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": pod.memory}},
        {"name": "scratch", "emptyDir": {}},
        *({"name": names[each], "persistentVolumeClaim": {"claimName": each}} for each in claims),
    ]
    return template


def _template(cluster: ClusterConfig, pod: Pod, image: str, **container: Any) -> Spec:
    taints = dict.fromkeys([*pod.tolerate, *([GPU] if isinstance(pod, GPUWorkers) else [])])
    optional = {
        "serviceAccountName": cluster.service_account,
        "imagePullSecrets": [{"name": name} for name in cluster.pull_secrets],
        "nodeSelector": pod.node_selector,
        "tolerations": [{"key": key, "operator": "Exists"} for key in taints],
    }
    return {
        "metadata": {"labels": LABELS},
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": cluster.user,
                "runAsGroup": cluster.group,
                "fsGroup": cluster.group,
                # Or every pod would start by changing the group of every slide.
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            **_given(optional),
            "containers": [{**_given(container), "image": image, "securityContext": UNPRIVILEGED}],
        },
    }


def _given(fields: Spec) -> Spec:
    return {key: value for key, value in fields.items() if value}
