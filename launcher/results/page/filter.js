// The filter. Each term is a word to look for, or compares a setting or a metric with a value.

const TERM = /(?:\[[^\]]*\]|"[^"]*"|'[^']*'|\S)+/g;
const ITEM = /(?:\[[^\]]*\]|"[^"]*"|'[^']*'|[^,])+/g;
const COMPARISON = /^(.+?)(!=|<=|>=|=|<|>)(.*)$/;
const ORDERS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };

const unquoted = (text) => text.trim().replace(/^(["'])(.*)\1$/, "$2");
const asNumber = (text) => (text === "" ? NaN : Number(text));

// Returns one spelling for all texts that mean the same value, such as 1e-3 and 0.001.
function canonical(text) {
  text = unquoted(text).toLowerCase();
  if (/^\[.*\]$/.test(text)) return `[${text.slice(1, -1).split(",").map(canonical)}]`;
  // A long number, such as a hash that happens to have no letters, would lose its last digits.
  return Number.isFinite(asNumber(text)) && !/^\d{16}/.test(text) ? String(Number(text)) : text;
}

class Filter {
  constructor({ runs, keys, shared }) {
    Object.assign(this, { keys, shared });
    const namesIn = (field) => [...new Set(runs.flatMap((run) => Object.keys(run[field] ?? {})))];
    this.settings = [...Object.keys(shared), ...namesIn("settings")];
    this.metrics = namesIn("metrics");
  }

  // Returns a function that tests a run, and the keys in the query that these runs don't have.
  parse(query) {
    const unknown = [];
    const terms = query.replace(/\s*(!=|<=|>=|=|<|>)\s*/g, "$1").match(TERM) ?? [];
    const tests = terms.map((term) => {
      const [, key, operator, value] = term.match(COMPARISON) ?? [];
      if (!key) return (run) => this.mentions(run, unquoted(term).toLowerCase());
      const read = this.reader(key);
      const compare = read && this.comparison(operator, value);
      if (!read) unknown.push(key);
      // A folder's name may hold an = too.
      return (run) => (read ? compare(read(run)) : run.name.includes(term));
    });
    return { passes: (run) => tests.every((test) => test(run)), unknown };
  }

  mentions(run, word) {
    if ([run.name, run.status, run.cause, ...run.pairs].some((text) => text.toLowerCase().includes(word))) return true;
    return Boolean(run.settings) && Object.values({ ...this.shared, ...run.settings }).includes(word);
  }

  // Returns a function that gives a run's texts for the key: its exact value, and the one in the table.
  reader(key) {
    const texts = (...values) => values.filter((value) => value != null && value !== "").map(String);
    const setting = (name) => (run) =>
      run.settings ? texts(run.settings[name] ?? this.shared[name], run.cells[this.keys.indexOf(name)]) : [];
    const onlyEnding = (names) => {
      const found = names.filter((name) => name.endsWith(`.${key}`));
      return found.length === 1 && setting(found[0]);
    };
    if (key === "status") return (run) => [run.status];
    if (this.settings.includes(key)) return setting(key);
    if (key === "score" || key === "step") return (run) => texts(run[key]);
    const metric = this.metrics.includes(key) && ((run) => texts(run.metrics[key]));
    return onlyEnding(this.keys) || metric || onlyEnding(this.settings);
  }

  comparison(operator, value) {
    if (!value) return () => true; // it is still being typed
    if (operator in ORDERS) return ([text = ""]) => ORDERS[operator](asNumber(text), asNumber(value));
    const wanted = [value, ...(value.match(ITEM) ?? [])].map(canonical);
    // A config holds absolute paths.
    const equals = (text) => wanted.some((each) => text === each || (text[0] === "/" && text.endsWith(`/${each}`)));
    return (texts) => texts.map(canonical).some(equals) === (operator === "=");
  }
}
