"""Alembic points and meshes, through the optional alembic3d package."""
