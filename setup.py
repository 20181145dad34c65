"""Hands the requirements in settings.ini to setuptools."""

from configparser import ConfigParser, ExtendedInterpolation

from setuptools import setup

settings = ConfigParser(interpolation=ExtendedInterpolation())
settings.read("settings.ini", encoding="utf-8")

setup(
    install_requires=settings["requirements"]["core"].split(),
    extras_require={name: listed.split() for name, listed in settings["extras"].items()},
)
