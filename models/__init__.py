"""Encoders, the weak classifier, SP-LNPL, MIL models, tasks, metrics and the epoch loop."""
