"""`nextpick keys`."""

from typing import Literal

import typer

cli = typer.Typer(help="Rotate a key while the service runs.", no_args_is_help=True)


@cli.command("rotate")
def rotate_key(role: Literal["admin", "api"]) -> None:
    """Generate a new key. The old key stays valid until it is retired."""
    from app.auth.keys import find_served_key
    from app.settings import load_settings

    key = find_served_key(load_settings(), role)
    key.rotate_key()
    print(f"The new key is in {key.path}. Once all clients use it: nextpick keys retire {role}")


@cli.command("retire")
def retire_old_key(role: Literal["admin", "api"]) -> None:
    """Stop accepting the old key."""
    from app.auth.keys import find_served_key
    from app.settings import load_settings

    key = find_served_key(load_settings(), role)
    key.retire_old_key()
    print(f"The old key is retired. The current key is in {key.path}.")
