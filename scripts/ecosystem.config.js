// pm2 start scripts/ecosystem.config.js --only waggle-miner [-- FLAGS]     (or waggle-validator)
//
// Settings come from the .env in the folder where you run that, and from FLAGS.
// Keep keys out of this file and out of the environment: `pm2 save` writes both where others can read them.
const path = require("path");

const root = path.resolve(__dirname, "..");
const flags = process.argv.includes("--") ? process.argv.slice(process.argv.indexOf("--") + 1) : [];

module.exports = {
  apps: ["miner", "validator"].map((role) => ({
    name: `waggle-${role}`,
    script: path.join(root, "neurons", `${role}.py`),
    interpreter: path.join(process.env.VIRTUAL_ENV || path.join(root, ".venv"), "bin", "python"),
    args: flags,
    cwd: process.cwd(),
    kill_timeout: 120000, // to write a large checkpoint
    exp_backoff_restart_delay: 5000, // in ms, and growing: each start asks the chain, which may be limiting requests
    stop_exit_codes: [0, 78], // the last round, and bad settings
  })),
};
