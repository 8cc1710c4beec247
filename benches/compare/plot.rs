//! The ratios as a picture: a panel for each kind of buffer, and a line for each collective.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::table::{Table, size};

const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
];

pub fn draw(path: &Path, tables: &[Table]) -> Result<()> {
    let canvas = SVGBackend::new(path, (480 * tables.len() as u32, 380)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let ratios = tables.iter().flat_map(Table::grid).flat_map(|row| &row.1).map(|it| it.ratio);
    let top = ratios.fold(2.0, f64::max).ceil() + 1.0;
    for (panel, table) in canvas.split_evenly((1, tables.len())).iter().zip(tables) {
        let last = table.sizes.len() - 1;
        let mut chart = ChartBuilder::on(panel)
            .caption(table.title.replace('`', ""), ("sans-serif", 18))
            .margin(10)
            .margin_right(30)
            .x_label_area_size(24)
            .y_label_area_size(44)
            .build_cartesian_2d(0..last.max(1), 0.0..top)?;
        let label = |&index: &usize| table.sizes.get(index).map_or(String::new(), |&it| size(it));
        let mut mesh = chart.configure_mesh();
        mesh.light_line_style(TRANSPARENT)
            .x_label_formatter(&label)
            .label_style(("sans-serif", 14));
        mesh.y_desc("times as fast as the best peer").draw()?;
        chart.draw_series(LineSeries::new([(0, 1.0), (last, 1.0)], BLACK.stroke_width(2)))?;
        for ((collective, cells), &colour) in table.grid().zip(COLOURS.iter().cycle()) {
            let points = cells.iter().map(|cell| cell.ratio).enumerate();
            let line = LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3);
            let key = move |(x, y)| Circle::new((x + 10, y), 4, colour.filled());
            chart.draw_series(line)?.label(collective).legend(key);
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperRight).label_font(("sans-serif", 14)).draw()?;
    }
    Ok(canvas.present()?)
}
