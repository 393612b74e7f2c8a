"""A stand-in for HologramAgent's kernel, written from its protocol and sharing no code with dshgate.

    with Kernel(folder, env={...}) as ha:      # generation=3 or 2
        ha.install(hmap)
        ha.start()
        ha.tools, ha.stages                    # what the plugin registered
        ha.invoke("dsh_echo", {"text": "hi"})  # tool.invoke alone: the raw result
        ha.begin("dsh_echo", {})               # the same, not awaited: .result(), .cancel()
        ha.run_tool("cmd_run", {...})          # both tool stages around the call: the model's text
        ha.run_batch([(name, arguments), ...]) # post_action, then the calls
        ha.turn("hello", batch, reply="bye")   # every stage of a turn

`ha.builtin` holds HA's own tools as functions, `ha.vault` its secrets by alias, and `ha.neighbours` the
hooks of a second plugin. Leaving the block stops the plugin and raises Violation for any breach of the
protocol, leaked block or surviving child.
"""

from tests.hologram.kernel.agent import Kernel
from tests.hologram.kernel.wire import Refusal, Violation

__all__ = ["Kernel", "Refusal", "Violation"]
