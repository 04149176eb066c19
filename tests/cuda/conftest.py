from tests.cuda.stand_in import stand_in

__all__ = ["stand_in"]
