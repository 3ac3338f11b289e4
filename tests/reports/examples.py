"""Small reports and histories. `text` fills every field that a user's own words can reach."""

from html.parser import HTMLParser

ENVIRONMENT = {"devices": "1 x cpu", "versions": {"robustlr": "0.1.0"}}


class Page(HTMLParser):
    """A page's tags, the descriptions of its images, and its text with blanks collapsed."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.images, self._words = [], [], []
        self.feed(html)
        self.text = " ".join(self._words)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        if tag == "img":
            self.images.append(dict(attrs)["alt"])

    def handle_data(self, data):
        if self.lasttag != "style":
            self._words += data.split()


def attack(text="masked"):
    row = {"attack": "apgd", "norm": "linf", "eps": 0.1, "accuracy": 0.5, "examples": 40, "steps": 20}
    return row | {"nonfinite_examples": 0, "warnings": [{"name": "masked", "message": f"Doubt {text}"}]}


def evaluation(text="masked"):
    stages = [{"name": "clean", "accuracy": 0.9}, {"name": "apgd-ce", "accuracy": 0.5}]
    return attack(text) | {"attack": "quick", "folder": "evaluations/a", "stages": stages, "largest_perturbation": 0.1}


def privacy(text="north"):
    client = {"name": text, "rows": 300, "epsilon": 2.0, "sample_rate": 0.1, "noise_multiplier": 1.5, "steps": 20}
    terms = {"epsilon": 2.0, "delta": 1e-5, "unit": "row", "accountant": "pld", "lost_share": 0.0, "not_private": []}
    return terms | {"clients": [client], "public": [f"the rows of {text}"]}


def classification(text="mine"):
    config = {"data": text, "model": text, "method": "dlrt", "ignore": [text, "id"]}
    config |= {"norm": "linf", "eps": [8 / 255], "attack_examples": 40}
    config |= dict.fromkeys(("adversarial", "loss_exponent", "penalty", "penalty_weight"))
    layer = {"path": text, "shape": [10, 8], "rank": [2, 2], "parameters": 40, "multiply_adds": 40, "reason": text}
    size = {"rate": 0.5, "parameters": 40, "dense_parameters": 80, "multiply_adds": 40, "dense_multiply_adds": 80}
    report = {
        "config": config,
        "clean_accuracy": 0.9,
        "validation_accuracy": 0.8,
        "metrics": [],
        "class_accuracy": [{"class": text, "accuracy": 0.9, "examples": 88}],
        "robust_accuracy": [attack(text), evaluation(text)],
        "compression": size,
        "privacy": None,
        "monitor": None,
        "examples": {"train": 300, "validation": 30, "test": 88},
        "layers": [layer | {"condition_number": 2.0, "singular_values": [2.0, 1.0]}],
        "skipped_steps": 0,
        "training_seconds": 3.0,
        "environment": ENVIRONMENT,
    }
    row = {"accuracy": 0.7, "validation_accuracy": 0.8, "parameters": 40, "ranks": {text: [2, 2]}}
    row |= {"skipped_steps": 0, "seconds": 1.5}
    return report, [row | {"epoch": epoch, "loss": 1 / epoch, "validation_loss": 1.25 / epoch} for epoch in (1, 2)]


def regression(metrics):
    report, history = classification()
    report |= {"clean_accuracy": None, "validation_accuracy": None, "class_accuracy": [], "robust_accuracy": []}
    report["metrics"] = [{"name": name, "value": value} for name, value in metrics.items()]
    return report, [row | {"accuracy": None, "validation_accuracy": None} for row in history]


def federation(text="mine"):
    facts = {"task": "classification", "client_names": [text], "client_rows": [300], "client_people": None}
    facts |= {
        "transport": "simulation",
        "rounds": 1,
        "label_counts": [{text: 300}],
        "bytes_up": 400,
        "bytes_down": 800,
        "row_space_drift": 0.25,
    }
    report = {
        "config": {"data": [text, "south.csv"], "model": text, "method": "fedsvd", "per_round": 1},
        "clean_accuracy": 0.9,
        "privacy": privacy(text),
        "federation": facts,
        "examples": {"test": 88},
        "environment": ENVIRONMENT,
    }
    row = {"round": 1, "loss": None, "validation_loss": 0.5, "validation_accuracy": 0.9, "epsilon": 2.0}
    return report, [row | {"bytes_up": 400, "bytes_down": 800}]
