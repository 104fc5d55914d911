"""The types in which a run's hidden states are asked for and given."""

from probekit.study.store.hidden import Hidden as Hidden
from probekit.study.store.hidden import Layer as Layer
