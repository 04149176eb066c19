from tests.cuda.pretended import pretended
from tests.cuda.stand_in import stand_in

__all__ = ["pretended", "stand_in"]
