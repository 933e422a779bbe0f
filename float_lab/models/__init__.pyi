from .fake_quantization import fake_quantize as fake_quantize
from .loading import Unmatched as Unmatched
from .loading import load as load
from .simulation import Simulation as Simulation
from .simulation import simulate as simulate
