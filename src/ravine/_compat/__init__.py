"""A folder or a file for each outside tool or package: its names, configs, checkpoints and adapter.

The layers below learn of them here. No tool is imported or patched by this.
"""

from ravine._compat.ai_toolkit.checkpoints import REFERENCES as AI_TOOLKITS
from ravine._compat.ai_toolkit.config import AiToolkit
from ravine._compat.axolotl.config import Axolotl
from ravine._compat.bitsandbytes.checkpoints import REFERENCES as BITSANDBYTES
from ravine._compat.dadaptation import REFERENCES as ESTIMATORS
from ravine._compat.deepspeed import partitions
from ravine._compat.deepspeed.config import DeepSpeed
from ravine._compat.diffusers import Diffusers
from ravine._compat.hydra import Hydra
from ravine._compat.kohya import direct
from ravine._compat.kohya.config import Kohya
from ravine._compat.lambs import REFERENCES as LAMBS
from ravine._compat.lightning.config import Lightning
from ravine._compat.llama_factory import LlamaFactory
from ravine._compat.llm_foundry import monitor
from ravine._compat.llm_foundry.checkpoints import REFERENCES as FOUNDRYS
from ravine._compat.llm_foundry.config import LlmFoundry
from ravine._compat.opennmt.config import OpenNmt
from ravine._compat.pytorch import clipping, ddp, distributed_checkpoint, fsdp1, zero
from ravine._compat.pytorch.checkpoints import REFERENCES as TORCHS
from ravine._compat.schedulefree import REFERENCES as SCHEDULE_FREE
from ravine._compat.torchtitan import Torchtitan
from ravine._compat.torchtune.config import Torchtune
from ravine._compat.transformers.checkpoints import REFERENCES as TRANSFORMERS
from ravine._compat.transformers.config import Transformers
from ravine._config.dialects import TOOLS
from ravine._optimizer import hooks
from ravine._optimizer.optimizer import Optimizer
from ravine._optimizer.reference import PEERS, TARGETS

_TOOLS = (
    *(AiToolkit, Kohya, Transformers, LlmFoundry, OpenNmt, Axolotl, LlamaFactory),
    *(Diffusers, DeepSpeed, Torchtitan, Torchtune, Hydra, Lightning),
)
TOOLS.update({tool.name: tool() for tool in _TOOLS})
PEERS += *TORCHS, *FOUNDRYS, *LAMBS, *ESTIMATORS, *TRANSFORMERS, *SCHEDULE_FREE, *BITSANDBYTES, *AI_TOOLKITS
TARGETS += "torch", "bitsandbytes"

hooks.on_construction += direct.when_built, zero.when_built
hooks.on_planning += partitions.check, fsdp1.check, zero.check, ddp.find_replicas
hooks.on_save.append(distributed_checkpoint.when_saving)
hooks.on_load.append(distributed_checkpoint.when_loading)
hooks.only_creates_state.append(distributed_checkpoint.is_creating_state)
hooks.freed_gradient_watches.append(clipping.ClippingWatch)
for _method in monitor.METHODS:
    setattr(Optimizer, _method.__name__, _method)
