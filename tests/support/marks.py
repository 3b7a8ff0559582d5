import pytest

from nnunet_ext.compat.release import IS_NNUNET_2_8

ON_A_REAL_GPU = [pytest.mark.cuda, pytest.mark.inductor, pytest.mark.needs_values]
compiling_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_A_REAL_GPU)])
needs_nnunet_2_9 = pytest.mark.skipif(IS_NNUNET_2_8, reason="needs nnU-Net 2.9")
needs_nnunet_2_8 = pytest.mark.skipif(not IS_NNUNET_2_8, reason="needs nnU-Net 2.8")
