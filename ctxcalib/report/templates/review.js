const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const findings = data.findings.map((row, index) => ({ ...JSON.parse(row.json), ...row, index }));
const formatKind = (kind) => kind.replace("_", " ");
const isAnnotation = (finding) => !finding.kind.startsWith("missing");
// By finding key: {decision, timestamp}. An undone decision stays as "undecided", to override earlier downloads.
const records = new Map();
const MAX_LABEL_COUNT = 100;
let visibleFindings = findings;
let selectedIndex = 0;
let isZoomed = false;
let hasUnsavedDecisions = false;

// Each finding has its own storage entries, so tabs cannot overwrite each other's decisions. The second is shared by
// all versions of the annotations, so that a rejection carries over to the audit of a corrected file.
const getStorageKeys = (finding) => [`ctxcalib:${data.annotationsHash}:${finding.key}`, `ctxcalib:${finding.proposalKey}`];

function loadRecords() {
  // Some browsers deny storage to local files.
  try {
    for (const finding of findings) {
      const [versioned, shared] = getStorageKeys(finding).map((key) => JSON.parse(localStorage.getItem(key)));
      for (const stored of [versioned, shared?.decision === "reject" ? shared : null]) {
        if (stored?.timestamp > (records.get(finding.key)?.timestamp ?? 0)) records.set(finding.key, stored);
      }
    }
  } catch {}
}

function getDecision(finding) {
  const decision = records.get(finding.key)?.decision;
  return decision === "undecided" ? undefined : decision;
}

for (const type of ["storage", "focus", "resize"]) {
  addEventListener(type, () => {
    loadRecords();
    renderPage();
  });
}
addEventListener("beforeunload", (event) => hasUnsavedDecisions && event.preventDefault());

function appendSvgElement(tag, attributes, text = "") {
  const node = document.createElementNS(getElement("overlay").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return getElement("overlay").appendChild(node);
}

const isOverlapping = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;

function drawFinding(finding) {
  const overlay = getElement("overlay");
  const image = data.images[finding.imageIndex];
  const viewBox = (isZoomed && finding.zoomRegion) || [0, 0, ...image.size];
  overlay.replaceChildren();
  overlay.setAttribute("viewBox", viewBox.join(" "));
  const toAttributes = ([x, y, width, height]) => ({ x, y, width: Math.max(width, 0), height: Math.max(height, 0) });
  const drawImage = (href, bbox) => appendSvgElement("image", { href, ...toAttributes(bbox), preserveAspectRatio: "none" });
  if (image.thumbnail) drawImage(image.thumbnail, [0, 0, ...image.size]);
  if (isZoomed && finding.crop) drawImage(finding.crop.url, finding.crop.bbox);

  const isFlagged = (bbox) => isAnnotation(finding) && finding.bbox && bbox.every((value, edge) => Math.abs(value - finding.bbox[edge]) < 0.1);
  // Earlier boxes have priority for their labels.
  const boxes = [
    { bbox: isAnnotation(finding) && finding.bbox, className: "flagged focus", label: finding.name },
    { bbox: finding.suggestion.bbox, className: "suggested focus", label: `${finding.name}?`, isLabelBelow: true },
    ...image.boxes.map(([name, bbox]) => ({ bbox, className: "object", label: isFlagged(bbox) ? "" : name })),
  ].filter(({ bbox }) => bbox);
  for (const { bbox, className } of boxes.toReversed()) appendSvgElement("rect", { ...toAttributes(bbox), class: className });
  const fontSize = 14 / (overlay.getScreenCTM().a || 1);
  const occupied = [];
  for (const { bbox: [x, y, , height], label, isLabelBelow } of boxes.slice(0, MAX_LABEL_COUNT)) {
    const baseline = isLabelBelow ? Math.min(y + height + fontSize, viewBox[1] + viewBox[3] - fontSize / 2) : Math.max(y - fontSize / 3, fontSize);
    const text = appendSvgElement("text", { x: Math.max(x, 0), y: baseline, "font-size": fontSize }, label);
    const bounds = text.getBoundingClientRect();
    if (occupied.some((other) => isOverlapping(bounds, other))) text.remove();
    else occupied.push(bounds);
  }
}

function renderPage() {
  const finding = visibleFindings[selectedIndex];
  getElement("progress").textContent = `${findings.filter(getDecision).length} of ${findings.length} decided`;
  getElement("finding").hidden = !finding;
  getElement("empty").hidden = Boolean(finding);
  [...getElement("list").children].forEach((item, index) => {
    item.className = getDecision(visibleFindings[index]) ?? "";
    item.ariaCurrent = index === selectedIndex;
  });
  if (!finding) return;
  getElement("list").children[selectedIndex].scrollIntoView({ block: "nearest" });
  drawFinding(finding);
  getElement("reason").textContent = finding.reason;
  getElement("effect").textContent = {
    add: "Accepting adds the green box.",
    relabel: `Accepting relabels the orange box as ${finding.suggestedName}.`,
    move: "Accepting replaces the orange box with the green one.",
    remove: "Accepting deletes the orange box.",
    check: "There is no automatic correction. Accepting lists the finding for manual correction.",
  }[finding.suggestion.action];
  getElement("caption").textContent = `${data.images[finding.imageIndex].name}, score ${finding.score.toFixed(2)}`;
  document.querySelector("[data-key=d]").disabled = !isAnnotation(finding);
}

function applyFilters() {
  const matchesFilter = (id, value) => !getElement(id).selectedIndex || getElement(id).value === value;
  visibleFindings = findings.filter((finding) => matchesFilter("kind", finding.kind) && matchesFilter("class", finding.name));
  const items = visibleFindings.map((finding, index) => {
    const item = document.createElement("li");
    item.textContent = `${data.first + finding.index}. ${formatKind(finding.kind)}: ${finding.name}`;
    item.onclick = () => moveSelection(index - selectedIndex);
    return item;
  });
  getElement("list").replaceChildren(...items);
  selectedIndex = Math.max(visibleFindings.findIndex((finding) => !getDecision(finding)), 0);
  renderPage();
}

function moveSelection(step) {
  selectedIndex = Math.max(Math.min(selectedIndex + step, visibleFindings.length - 1), 0);
  renderPage();
}

function recordDecision(decision) {
  const finding = visibleFindings[selectedIndex];
  if (!finding || (decision === "remove" && !isAnnotation(finding))) return;
  loadRecords();
  // The timestamp increases even if the clock is set back.
  const record = { decision, timestamp: Math.max(Date.now(), (records.get(finding.key)?.timestamp ?? 0) + 1) };
  records.set(finding.key, record);
  try {
    for (const key of getStorageKeys(finding)) localStorage.setItem(key, JSON.stringify(record));
  } catch {
    hasUnsavedDecisions = true;
  }
  moveSelection(decision === "undecided" ? 0 : 1);
}

function downloadDecisions() {
  loadRecords();
  const rows = findings.filter((finding) => records.has(finding.key)).map((finding) => {
    const { decision, timestamp } = records.get(finding.key);
    return `{"decision": "${decision}", "timestamp": ${timestamp}, "finding": ${finding.json}}`;
  });
  const content = `{"annotations_hash": "${data.annotationsHash}", "decisions": [\n${rows.join(",\n")}\n]}\n`;
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([content], { type: "application/json" }));
  link.download = "decisions.json";
  link.click();
  hasUnsavedDecisions = false;
}

const actions = {
  a: () => recordDecision("accept"),
  r: () => recordDecision("reject"),
  d: () => recordDecision("remove"),
  u: () => recordDecision("undecided"),
  j: () => moveSelection(1),
  k: () => moveSelection(-1),
  arrowdown: () => moveSelection(1),
  arrowup: () => moveSelection(-1),
  s: downloadDecisions,
  z: () => {
    isZoomed = !isZoomed;
    renderPage();
  },
};
const REPEATABLE_KEYS = ["j", "k", "arrowdown", "arrowup"];
addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (event.target.closest("select")) {
    if (key === "escape") event.target.blur();
    return;
  }
  // A held Enter key clicks the focused button repeatedly.
  if (event.repeat && key === "enter") event.preventDefault();
  if (!actions[key] || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (!event.repeat || REPEATABLE_KEYS.includes(key)) actions[key]();
});
for (const button of document.querySelectorAll("[data-key]")) {
  // The second click of a double click would decide the next finding.
  button.onclick = (event) => {
    if (event.detail <= 1) actions[button.dataset.key]();
  };
}
getElement("download").onclick = downloadDecisions;
for (const [id, field, label] of [["kind", "kind", formatKind], ["class", "name", String]]) {
  const values = [...new Set(findings.map((finding) => finding[field]))].sort();
  getElement(id).append(...values.map((value) => new Option(label(value), value)));
  getElement(id).onchange = applyFilters;
}
loadRecords();
applyFilters();
// After Back, a browser may restore the menus' values once this script has run.
addEventListener("pageshow", applyFilters);
