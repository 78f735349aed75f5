for (const header of document.querySelectorAll("#classes th")) {
  header.addEventListener("click", () => {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentNode.children) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const body = header.closest("table").tBodies[0];
    const getText = (row) => row.cells[header.cellIndex].textContent;
    const compareRows = header.cellIndex ? (a, b) => getText(a) - getText(b) : (a, b) => getText(a).localeCompare(getText(b));
    body.append(...[...body.rows].sort((a, b) => sign * compareRows(a, b)));
  });
}
