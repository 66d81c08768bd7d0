from glob import glob

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

launcher = Pybind11Extension("fusedk._C", sorted(glob("csrc/host/*.cpp")), cxx_std=17)
setup(ext_modules=[launcher])
