"""Where each public name of 0.1.0 is now."""

# The old module's name gives the new module itself.
MODULES = {
    "template.node.audit": "template.operator.audit",
    "template.node.doctor": "template.operator.doctor",
    "template.node.enquiry": "template.operator.enquiry",
    "template.node.interval": "template.miner.links",
    "template.node.keeper": "template.node.retention",
    "template.node.needs": "template.operator.requirements",
    "template.node.owner": "template.operator.owner",
    "template.node.packing": "template.miner.packing",
    "template.node.reveal": "template.validator.collecting",
    "template.node.scorer": "template.validator.scorer",
    "template.node.sealing": "template.validator.sealing",
    "template.node.states": "template.node.catching_up",
    "template.node.succession": "template.validator.succession",
    "template.node.weights": "template.validator.weights",
    "template.node.work": "template.miner.trainer",
    "template.training.dataset": "template.data.dataset",
    "template.training.hub": "template.data.hub",
    "template.training.prepare": "template.data.prepare",
    "template.training.prepare.pipeline": "template.data.prepare.pipeline",
    "template.training.prepare.records": "template.data.prepare.records",
    "template.training.prepare.rows": "template.data.prepare.rows",
    "template.training.prepare.sources": "template.data.prepare.sources",
    "template.training.prepare.writer": "template.compat.shard_writer",
    "template.training.shards": "template.data.shards",
    "template.training.tokenizers": "template.data.tokenizers",
}

# By today's module: the names that it no longer has, and where each is.
NAMES = {
    "neurons.miner": {"Miner": "template.compat.miner:Miner"},
    "neurons.validator": {"Validator": "template.compat.validator:Validator"},
    "template.data.dataset": {"MIN_SHARDS": "template.data.order:MIN_SHARDS"},
    "template.data.prepare.pipeline": {"NOT_AN_OBJECT": "template.data.prepare.shapes:NOT_AN_OBJECT"},
    "template.data.prepare.records": {"chat_segments": "template.compat.preparing:chat_segments"},
    "template.data.prepare.rows": {
        "Packer": "template.compat.preparing:Packer",
        "answer_row": "template.compat.preparing:answer_row",
    },
    "template.data.prepare.sources": {
        "BadRecord": "template.data.prepare.limits:BadRecord",
        "CHUNK": "template.data.prepare.reader:CHUNK",
        "HUB": "template.data.places:HUB",
        "MAX_RECORD": "template.data.prepare.limits:MAX_RECORD",
        "Reader": "template.data.prepare.reader:Reader",
        "check_text": "template.data.prepare.limits:check_text",
    },
    "template.devnet.cheats": {
        "BadReducer": "template.compat.cheats:BadReducer",
        "Impostor": "template.compat.cheats:Impostor",
        "Withholder": "template.compat.cheats:Withholder",
        "make_cheat": "template.compat.cheats:make_cheat",
    },
    "template.incentive.judge": {
        "LEAST_COSINE": "template.incentive.verdicts:LEAST_COSINE",
        "STEP_LENGTHS": "template.incentive.verdicts:STEP_LENGTHS",
        "weigh": "template.compat.scoring:weigh",
    },
    "template.incentive.signals": {
        "OUTLIER_SPREADS": "template.incentive.gauge:OUTLIER_SPREADS",
        "Probe": "template.compat.scoring:Probe",
    },
    "template.miner.links": {"before_the_seal": "template.compat.node:before_the_seal"},
    "template.miner.trainer": {"HeadStart": "template.compat.node:HeadStart"},
    "template.node.follower": {"ORPHAN_ROUNDS": "template.node.choice:ORPHAN_ROUNDS"},
    "template.node.retention": {"Keeper": "template.compat.node:Keeper"},
    "template.operator.audit": {"M": "template.report.journal:M"},
    "template.training.documents": {"documents_of": "template.compat.training:documents_of"},
    "template.training.inputs": {"find_data": "template.data.finding:find_data"},
    "template.training.learner": {
        "PRECISIONS": "template.training.devices:PRECISIONS",
        "device_name": "template.training.devices:device_name",
    },
    "template.training.ranks": {
        "Leader": "template.training.leader:Leader",
        "leading": "template.training.leader:leading",
        "make_learner": "template.training.leader:make_learner",
    },
    "template.validator.collecting": {"Reveal": "template.compat.collecting:Reveal"},
    "template.validator.succession": {
        "OFFER_FILE": "template.validator.offers:OFFER_FILE",
        "log": "template.validator.offers:log",
    },
    "template.validator.scorer": {
        "Books": "template.validator.books:Books",
        "RECEIPT_ROUNDS": "template.validator.books:RECEIPT_ROUNDS",
        "STANDINGS_FILE": "template.validator.books:STANDINGS_FILE",
        "log": "template.validator.books:log",
    },
}
