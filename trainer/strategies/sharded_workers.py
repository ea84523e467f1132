"""`sharded` in a cluster, where the owners are the replicas of all workers."""

from trainer.strategies.multi_worker import MultiWorker
from trainer.strategies.sharded import Sharded


class ShardedWorkers(Sharded, MultiWorker):
    """TensorFlow has no reduction to one worker, so all get each sum, and the others drop it."""
