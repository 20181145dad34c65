"""Hands the requirements in settings.ini to setuptools, and keeps nbdev's index out of the wheel."""

from configparser import ConfigParser, ExtendedInterpolation

from setuptools import setup
from setuptools.command.build_py import build_py


class WithoutSiteIndex(build_py):
    "Leaves out `_modidx.py`, which nbdev writes for its own use."

    def find_package_modules(self, package, package_dir):
        return [each for each in super().find_package_modules(package, package_dir) if each[1] != "_modidx"]


settings = ConfigParser(interpolation=ExtendedInterpolation())
settings.read("settings.ini", encoding="utf-8")

setup(
    cmdclass={"build_py": WithoutSiteIndex},
    install_requires=settings["requirements"]["core"].split(),
    extras_require={name: listed.split() for name, listed in settings["extras"].items()},
)
