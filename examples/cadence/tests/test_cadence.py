from edgequant_cadence import CADENCE

from edgequant.testing import conformance

test_conformance = conformance(CADENCE)
