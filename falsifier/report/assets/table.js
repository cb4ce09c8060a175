{
  const PAGE = 15, { columns, units, rows, found } = data.table, get = (id) => document.getElementById(id);
  const TESTS = { "<=": (a, b) => a <= b, ">=": (a, b) => a >= b, "<": (a, b) => a < b, ">": (a, b) => a > b };
  const lower = (value) => String(value ?? "").toLowerCase();
  const sortable = (value) => (value === "inf" || value === "-inf" ? number(value) : value);
  let page = 0, sorted = -1, direction = 1;

  // A word is either NAME, a comparison and a value, or text that some cell must hold.
  const conditionOf = (word) => {
    const [, name, sign, value] = word.match(/^(.+?)(<=|>=|<|>|=)(.+)$/) ?? [];
    const column = columns.map(lower).indexOf(name);
    if (column < 0) return (row) => row.some((cell) => lower(cell).includes(word));
    if (sign === "=") return (row) => lower(row[column]) === value || row[column] === +value;
    return (row) => TESTS[sign](number(row[column]), +value);
  };
  const order = (first, second) => {
    const a = sortable(first[sorted]), b = sortable(second[sorted]);
    return (a === null) - (b === null) || direction * ((a > b) - (a < b));
  };
  const lineOf = (row) => {
    const line = make("tr", { tabIndex: 0 }, ...row.map((cell) => make("td", {}, String(cell ?? ""))));
    if (data.replay) line.onfocus = () => Object.assign(get("chosen"), { hidden: false, textContent: `${data.replay} ${row[0]}` });
    return line;
  };
  const show = (wanted) => {
    const words = lower(get("filter").value).replace(/\s*(<=|>=|<|>|=)\s*/g, "$1").split(/\s+/).filter(Boolean);
    const conditions = words.map(conditionOf), among = get("among").value === "found" ? rows.slice(0, found) : rows;
    const kept = among.filter((row) => conditions.every((holds) => holds(row)));
    if (sorted >= 0) kept.sort(order);
    page = wanted;
    const shown = kept.slice(page * PAGE, (page + 1) * PAGE), last = page * PAGE + shown.length;
    get("episodes").tBodies[0].replaceChildren(...shown.map(lineOf));
    get("count").textContent = kept.length ? `${page * PAGE + 1} to ${last} of ${kept.length}` : "None";
    get("previous").disabled = !page;
    get("next").disabled = last >= kept.length;
  };
  const headings = columns.map((name, column) => {
    const onclick = () => {
      direction = sorted === column ? -direction : 1;
      sorted = column;
      headings.forEach((each, i) => (each.ariaSort = i !== column ? null : direction > 0 ? "ascending" : "descending"));
      show(0);
    };
    return make("th", {}, make("button", { onclick }, units[column] ? `${name} (${units[column]})` : name));
  });
  get("episodes").tHead.append(make("tr", {}, ...headings));
  get("filter").oninput = get("among").onchange = () => show(0);
  get("previous").onclick = () => show(page - 1);
  get("next").onclick = () => show(page + 1);
  show(0);
}
