"""The segments lens: does a model rely on the parts of an image that people rely on?"""

import os


def disable_pot_backends() -> None:
    """Stop POT, the EMD solver, from importing every installed array library, which takes seconds.

    The setting is process-wide, so call this only in a process that Dissonance started.
    """
    for library in ("PYTORCH", "JAX", "TENSORFLOW", "CUPY"):
        os.environ[f"POT_BACKEND_DISABLE_{library}"] = "1"
