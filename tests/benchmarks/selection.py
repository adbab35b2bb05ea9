"""SP-LNPL on one core, at the size of an average Camelyon16 slide."""

import timeit
from functools import partial

import faiss
import numpy as np

from gigamil.models.sp_lnpl import select_key_instances

faiss.omp_set_num_threads(1)
rng = np.random.default_rng(0)
features = rng.normal(size=(30_068, 512)).astype(np.float32)
scores = rng.normal(size=len(features))
for rule in ("partition", "neighbourhood"):
    select = partial(select_key_instances, features, scores, rule=rule)
    seconds = np.median(timeit.repeat(select, number=1, repeat=5))
    print(f"SP-LNPL {rule}, 30,068 × 512: {seconds:.2f} s")
