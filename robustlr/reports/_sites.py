"""What the terminal and the page say of real sites."""

from collections import Counter
from typing import Any

from robustlr.reports._notation import budget


def guarantee(site: dict[str, Any]) -> str:
    if "unit" not in site:
        return "it never joined"
    if site["epsilon"] is None:
        return "no guarantee"
    spent = f"epsilon {budget(site['epsilon'])} of {budget(site['budget'])}"
    return f"{spent} at delta {site['delta']:g}, for one {site['unit']}"


def drops(facts: dict[str, Any]) -> Counter[tuple[str, str]]:
    """The rounds that a site has missed for a reason."""
    return Counter((drop["site"], drop["reason"]) for drop in facts["dropped"])


def site_summary(site: dict[str, Any]) -> str:
    return f"The run is over.\nPrivacy        {guarantee(site)}"


def sites_lines(facts: dict[str, Any]) -> list[str]:
    """None for a simulation."""
    lines = [f"Site           {s['name']}: {s['rounds']} round(s), {guarantee(s)}" for s in facts.get("sites", ())]
    return lines + [f"Left out       {site}, of {n} round(s): {reason}" for (site, reason), n in drops(facts).items()]
