"use strict";
// Names, logs and sources come from users. They reach the page only as text nodes, through `h`.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const descriptions = new Map(data.descriptions);
const filedSolutions = new Map(data.solutions.map((solution) => [solution.name, solution]));
const TIMES = ["kernel_gpu_ms", "kernel_ms", "latency_ms", "e2e_ms"];
const RANKING_RULE =
  "Passing more ranks higher, however slow. = marks a tie within the noise. " +
  "A speedup in brackets covers only what was passed. " +
  "“vs reference” includes setup() and launches.";

function h(tag, properties, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (name.startsWith("on")) element[name] = value;
    else if (value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child != null && child !== false) element.append(child);
  return element;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const chips = (...texts) => h("div", { class: "chips" }, texts.map((text) => text && h("span", {}, text)));
const heading = (title, text, ...tags) =>
  h("div", { class: "heading" }, h("h2", {}, title), text && h("p", { class: "soft" }, text), chips(...tags));
const card = (title, control, ...body) =>
  h("section", { class: "card" }, h("header", {}, h("h3", {}, title), control), body);
const breakable = (name) => name.split(/(?<=_)/).map((part) => [part, h("wbr")]);
const method = (keys) => (keys.time ? `${keys.time}, clock: ${keys.clock}` : "nothing passed");

// Filters

const query = () => byId("search").value.trim().toLowerCase();
const mentions = (...texts) => texts.some((text) => (text ?? "").toLowerCase().includes(query()));
const isOnHardware = (keys) => ["", keys.hardware].includes(byId("hardware").value);
const shownSolutions = (board) =>
  board.solutions.filter(
    (row) => mentions(board.definition, row.solution, row.author) && (row.complete || !byId("complete").checked),
  );
const shownBoards = () => data.boards.filter((board) => isOnHardware(board) && shownSolutions(board).length);

// Tables. A column has a title and a value to sort by, and may have another way to show it.

function table(columns, rows) {
  const body = h("tbody");
  const kind = (column) => (column.isNumber ? "number" : null);
  const cell = (column, row) => h("td", { class: kind(column) }, (column.show ?? column.value)(row) ?? "-");
  const lines = rows.map((row) => ({ row, element: h("tr", {}, columns.map((column) => cell(column, row))) }));
  const headers = columns.map((column, index) =>
    h("th", { class: kind(column), title: column.help }, h("button", { onclick: () => sortBy(index) }, column.title)),
  );

  function sortBy(index) {
    const { value, highIsGood } = columns[index];
    const before = headers[index].getAttribute("aria-sort");
    const isDescending = before ? before === "ascending" : highIsGood;
    for (const header of headers) header.removeAttribute("aria-sort");
    headers[index].setAttribute("aria-sort", isDescending ? "descending" : "ascending");
    const sorted = [...lines].sort((first, second) => {
      const [a, b] = [value(first.row), value(second.row)];
      if (a == null || b == null) return (a == null) - (b == null);
      const order = typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b;
      return isDescending ? -order : order;
    });
    for (const line of sorted) body.append(line.element);
  }

  for (const line of lines) body.append(line.element);
  return h("div", { class: "scroll" }, h("table", {}, h("thead", {}, h("tr", {}, headers)), body));
}

const textColumn = (title, key) => ({ title, value: (row) => row[key] });
const figureColumn = (title, key, label, more) => ({
  title, isNumber: true, value: (row) => row[key], show: (row) => row[label ?? key], ...more,
});
const rankColumn = {
  title: "Rank",
  value: (row) => row.rank,
  show: (row) => h("span", { class: row.rank_label.match(/^1=?$/) ? "rank first" : "rank" }, row.rank_label),
};
const speedupColumns = [
  figureColumn("vs reference", "speedup_over_reference", "reference_label", {
    highIsGood: true, help: "Geometric mean of reference_latency_ms / latency_ms",
  }),
  figureColumn("vs baseline", "speedup_over_baseline", "baseline_label", {
    highIsGood: true, help: "Geometric mean, by the ranked time",
  }),
];

function shareColumn(title, good, bad, all) {
  const bar = (name, share) => h("span", { class: name, style: `width: ${100 * share}%` });
  return {
    title, isNumber: true, highIsGood: true,
    value: (row) => row[good] / row[all],
    show: (row) => [
      `${row[good]}/${row[all]}`,
      h("span", { class: "meter" }, bar("good", row[good] / row[all]), bar("bad", (row[bad] ?? 0) / row[all])),
    ],
  };
}

function solutionButton(board, name) {
  const row = board.solutions.find((other) => other.solution === name);
  return row && h(
    "button", { class: "solution", title: name, onclick: () => openSolution(board, row) },
    h("i", { style: `background: ${row.colour}` }), h("span", {}, name),
  );
}

// Plots

function plotCard(title, choices, board) {
  if (!choices.length) return null;
  const plot = h("div", { class: "plot" });
  const options = choices.map(([name], index) => h("option", { value: index }, name));
  const select = h("select", { "aria-label": title, onchange: () => plot.draw() }, options);
  plot.draw = () => {
    const figure = structuredClone(choices[select.value][1]);
    const shown = new Set(shownSolutions(board).map((row) => row.index));
    const style = getComputedStyle(document.body);
    const colour = (name) => style.getPropertyValue(name);
    const grid = { gridcolor: colour("--line"), linecolor: colour("--line") };
    const traces = figure.data.filter((trace) => trace.meta === undefined || shown.has(trace.meta));
    // The leaderboard's dots are the legend of the solutions.
    for (const trace of traces) trace.showlegend = trace.meta === undefined;
    const layout = {
      ...figure.layout,
      xaxis: { ...figure.layout.xaxis, ...grid },
      yaxis: { ...figure.layout.yaxis, ...grid },
      legend: { x: 0, y: 1, bgcolor: "transparent" },
      font: { family: style.fontFamily, size: 11, color: colour("--soft") },
      margin: { t: 8, r: 14, b: 44, l: 54 },
      paper_bgcolor: colour("--card"),
      plot_bgcolor: colour("--card"),
    };
    const modeBarButtons = [["toImage", "zoom2d", "pan2d", "resetScale2d"]];
    Plotly.react(plot, traces, layout, { responsive: true, displaylogo: false, modeBarButtons });
  };
  const hasChoice = choices.length > 1;
  return card(hasChoice ? title : `${title} ${choices[0][0]}`, hasChoice && select, plot);
}

// Views

function overview() {
  const leaderColumns = [
    {
      ...textColumn("Definition", "definition"),
      show: (row) => h("a", { class: "link", href: link(row.board), title: row.definition }, row.definition),
    },
    {
      ...textColumn("Leader", "solution"),
      show: (row) => (row.passed ? solutionButton(row.board, row.solution) : null),
    },
    shareColumn("Passed", "passed", "failed", "workloads"),
    ...speedupColumns,
  ];
  const solved = shareColumn("Definitions solved", "solved", null, "definitions");
  const authorColumns = [rankColumn, textColumn("Author", "author"), solved, ...speedupColumns];
  const groupOf = (keys) => JSON.stringify([keys.hardware, keys.time, keys.clock]);
  const cards = [...new Set(shownBoards().map(groupOf))].flatMap((group) => {
    const boards = shownBoards().filter((board) => groupOf(board) === group);
    const leaders = boards.map((board) => ({ ...shownSolutions(board)[0], board }));
    const authors = data.authors.find((rows) => groupOf(rows[0]) === group);
    const titled = (title, ...body) => card(`${title} on ${boards[0].hardware}`, h("small", {}, method(boards[0])), body);
    return [
      titled("Leaders", table(leaderColumns, leaders), h("p", {}, RANKING_RULE)),
      ...(authors ? [titled("Authors", table(authorColumns, authors))] : []),
    ];
  });
  return [
    heading("Overview", "Results from different hardware or clocks are never ranked together."),
    ...data.notes.map((note) => h("p", { class: "note" }, note)),
    ...(cards.length ? cards : [h("p", { class: "note" }, "There are no results to show.")]),
  ];
}

function boardView(board) {
  const solution = { ...textColumn("Solution", "solution"), show: (row) => solutionButton(board, row.solution) };
  const baseline = board.solutions[0].baseline;
  const leaderboard = table(
    [
      rankColumn, solution, textColumn("Author", "author"),
      shareColumn("Passed", "passed", "failed", "workloads"),
      ...(board.solutions.some((row) => row.not_run) ? [figureColumn("Failed", "failed"), figureColumn("Not run", "not_run")] : []),
      figureColumn("Best on", "best_on", null, { highIsGood: true, help: "Workloads won or tied" }),
      figureColumn("Geomean", "geomean_ms", "geomean_label"),
      ...speedupColumns,
    ],
    shownSolutions(board),
  );
  const ties = { title: "Tied with", value: (row) => row.tied_with.join(", ") || null };
  const best = table(
    [textColumn("Workload", "label"), solution, ties, figureColumn("Time", "ms", "ms_label")],
    board.workloads,
  );
  const { time = [], share = [], roofline = [] } = board.figures ?? {};
  return [
    heading(board.definition, descriptions.get(board.definition), board.hardware, method(board), counted(board.workloads.length, "workload")),
    card("Leaderboard", baseline && h("small", {}, `Baseline: ${baseline}`), leaderboard, h("p", {}, RANKING_RULE)),
    h("div", { class: "plots" }, plotCard("Time against", time, board), plotCard("Speedup over", share, board), plotCard("Roofline", roofline, board)),
    card("Best per workload", null, best),
  ];
}

// One solution

function resultsPanel(results) {
  const measured = (key, title) => ({
    title, isNumber: true, value: (row) => row[key]?.[0], show: (row) => row[key]?.[1],
  });
  const status = {
    ...textColumn("Status", "status"),
    show: (row) => h("span", { class: { PASSED: "good", NOT_RUN: "soft" }[row.status] ?? "bad" }, row.status),
  };
  const times = TIMES.filter((key) => results.some((row) => row[key])).map((key) => measured(key, key));
  return table([textColumn("Workload", "label"), status, ...times, measured("speedup_factor", "vs reference")], results);
}

// Workloads with the same text are shown once.
function groupedPanel(results, describe, otherwise) {
  const groups = new Map();
  for (const row of results) {
    const [title, ...texts] = describe(row);
    const text = texts.filter((index) => index !== undefined).map((index) => data.texts[index]).join("\n\n");
    const key = JSON.stringify([title, text]);
    if (!text && ["PASSED", "NOT_RUN"].includes(row.status)) continue;
    if (title && !groups.has(key)) groups.set(key, { title, text, labels: [] });
    groups.get(key)?.labels.push(row.label);
  }
  if (!groups.size) return h("p", { class: "soft" }, otherwise);
  return [...groups.values()].map(({ title, text, labels }) =>
    h(
      "section", {}, h("h3", {}, `${title} on ${counted(labels.length, "workload")}`),
      h("small", {}, labels.slice(0, 3).join("; "), labels.length > 3 && "; …"),
      h("pre", { class: "wrapped" }, text || "The log is empty."),
    ),
  );
}

function openSolution(board, row) {
  const filed = filedSolutions.get(row.solution);
  const results = row.cells.map((cell, index) => ({ status: "NOT_RUN", ...cell, label: board.workloads[index].label }));
  const launches = (one) => [one.kernels !== undefined && (one.library_only ? "Only library kernels" : "Launched"), one.kernels];
  const logs = (one) => [one.reason ? `${one.status} (${one.reason})` : one.status, one.message, one.warnings, one.log];
  const failuresFirst = [...results].sort((a, b) => (a.status === "PASSED") - (b.status === "PASSED"));
  const panels = {
    Results: () => resultsPanel(results),
    Source: () =>
      filed?.sources.map((source) => h("section", {}, h("h3", {}, source.path), h("pre", {}, source.content))) ??
      h("p", { class: "soft" }, "This solution is not in the dataset."),
    Launches: () => groupedPanel(results, launches, "No kernel launches were recorded."),
    Logs: () => groupedPanel(failuresFirst, logs, "Nothing failed, and nothing was printed."),
  };
  const panel = h("div", { class: "panel", role: "tabpanel" });
  const tabs = Object.keys(panels).map((name) => h("button", { role: "tab", onclick: () => show(name) }, name));
  function show(name) {
    for (const tab of tabs) tab.setAttribute("aria-selected", tab.textContent === name);
    panel.replaceChildren(...[panels[name]()].flat());
  }
  show(row.failed ? "Logs" : "Results");
  const dialog = byId("details");
  dialog.replaceChildren(
    h(
      "div", {},
      h("button", { class: "close", "aria-label": "Close", onclick: () => dialog.close() }, "×"),
      heading(row.solution, filed?.description, row.author && `by ${row.author}`, filed?.language, filed?.entry_point, board.hardware),
      h("div", { class: "tabs", role: "tablist" }, tabs),
      panel,
    ),
  );
  dialog.showModal();
}

// Navigation. The address names a board, so a link to one can be shared.

const link = (board) => `#${[board.definition, board.hardware, board.time, board.clock].map(encodeURIComponent).join("/")}`;

function render() {
  const current = data.boards.find((board) => link(board) === location.hash);
  const entry = (href, isCurrent, ...label) => h("a", { href, "aria-current": isCurrent ? "page" : null }, label);
  byId("boards").replaceChildren(
    entry("#", !current, "Overview"),
    ...shownBoards().map((board) =>
      entry(link(board), board === current, breakable(board.definition), h("small", {}, [board.hardware, board.clock].filter(Boolean).join(" · "))),
    ),
  );
  for (const plot of document.querySelectorAll(".plot")) Plotly.purge(plot);
  byId("main").replaceChildren(...(current ? boardView(current) : overview()));
  for (const plot of document.querySelectorAll(".plot")) plot.draw();
}

document.title = `${data.title}: fibench report`;
byId("title").textContent = data.title;
byId("totals").textContent = `${counted(data.results, "result")}, ${data.passed.toLocaleString("en")} passed`;
byId("footer").textContent = `fibench ${data.version}${data.newest ? ` · newest result ${data.newest}` : ""}`;
byId("hardware").append(
  h("option", { value: "" }, "All hardware"),
  ...[...new Set(data.boards.map((board) => board.hardware))].map((name) => h("option", { value: name }, name)),
);
for (const id of ["search", "hardware", "complete"]) byId(id).oninput = render;
byId("details").onclick = (event) => event.target === byId("details") && event.target.close();
matchMedia("(prefers-color-scheme: dark)").onchange = render;
onhashchange = () => {
  render();
  scrollTo(0, 0);
};
render();
